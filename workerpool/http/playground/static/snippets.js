// A request as code that saves the same audio. The key comes from the environment, so that the code is safe to share.

const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function curl(url, request, keyed) {
  return [
    `curl ${shellWord(url)}`,
    ...(keyed ? ['-H "Authorization: Bearer $WORKERPOOL_API_KEY"'] : []),
    "-H 'Content-Type: application/json'",
    "--fail -o speech.wav",
    `-d ${shellWord(JSON.stringify(request, null, 2).replaceAll("\n", "\n  "))}`,
  ].join(" \\\n  ");
}

// JSON's strings, numbers, lists and objects are Python literals too, and a request holds nothing else.
export function python(url, request, keyed) {
  return [
    `import json${keyed ? ", os" : ""}`,
    "from urllib.request import Request, urlopen",
    "",
    `url = ${JSON.stringify(url)}`,
    `body = ${JSON.stringify(request, null, 4)}`,
    'headers = {"Content-Type": "application/json"}',
    ...(keyed ? ['headers["Authorization"] = "Bearer " + os.environ["WORKERPOOL_API_KEY"]'] : []),
    "request = Request(url, json.dumps(body).encode(), headers)",
    'with urlopen(request) as reply, open("speech.wav", "wb") as file:',
    "    file.write(reply.read())",
  ].join("\n");
}
