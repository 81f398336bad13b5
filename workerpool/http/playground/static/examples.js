export const EXAMPLES = {
  Dialogue: [
    "Speaker 1: Did you know that you can hear this before I have finished making it?",
    "Speaker 2: Really? So the end of your sentence does not exist yet?",
    "Speaker 1: Not when I start. I just trust that it will turn up in time.",
  ].join("\n"),
  Story:
    "The last ferry had gone, and the harbour was quiet. [pause 0.8s] " +
    "Then, far out on the water, somebody began to ring a bell.",
  Greeting: "Hello! Thanks for calling. How can I help you today?",
};
