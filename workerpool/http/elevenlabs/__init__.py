"""ElevenLabs' text-to-speech API."""

from workerpool.http.elevenlabs import sockets, speech, voices

routes = [*speech.routes, *sockets.routes, *voices.routes]
