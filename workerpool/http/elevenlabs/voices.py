"""Which voice an id stands for, and the lists of voices."""

import msgspec
from aiohttp import web

from workerpool.audio.names import canonical
from workerpool.http.errors import NotFound, json_reply
from workerpool.http.front import FRONT

routes = web.RouteTableDef()

VOICE_ID = "{voice_id:[^/]+}"

# ElevenLabs' premade voices, past and present. Clients and examples have these ids as their defaults.
STOCK_IDS = frozenset(
    """
    21m00Tcm4TlvDq8ikWAM 29vD33N1CtxCmqQRPOHJ 2EiwWnXFnvU5JabPnv8n 5Q0t7uMcjvnagumLfvZi 9BWtsMINqrJLrRacOk9x
    AZnzlk1XvdvUeBnXmlld CYw3kZ02Hs0563khs1Fj CwhRBWXzGAHq8TQ4Fs17 D38z5RcWu1voky8WS1ja EXAVITQu4vr4xnSDxMaL
    ErXwobaYiN019PkySvjV FGY2WhTYpPnrIDTdsKH5 GBv7mTt0atIp3Br8iCZE IKne3meq5aSn9XLyUdCD JBFqnCBsd6RMkjVDRZzb
    LcfcDJNUP1GQjkzn1xUU MF3mGyEYCl7XYWbV9V6O N2lVS1w4EtoT3dr4eOWO ODq5zmih8GrVes37Dizd SAz9YHcvj6GT2YYXdXww
    SOYHLrjzK2X1ezoPC6cr TX3LPaxmHKxFdv7VOQHJ ThT5KcBeYPX3keUQqHPh TxGEqnHWrfWFTfGW9XjX VR6AewLTigWG4xSOukaG
    XB0fDUnXU5powFXDhCwa Xb7hH8MSUJpSbSDYk0k2 XrExE9yKIg1WjnnlVkGX ZQe5CZNOzWyzPSCn5a3c Zlb1dXrM653N07WRdFW3
    bIHbv24MWmeRgasZH58o bVMeCyTHy58xNoL34h3p cgSgspJ2msm6clMCkdW9 cjVigY5qzO86Huf0OWal flq6f7yk4E4fJM5XTYuZ
    g5CIjZEefAph4nQFvHAz hpp4J3VqNfWAUOO0d1Us iP95p4xoKVk53GoZ742B jBpfuIE2acCO8z3wKNLl jsCqWAovK2LkecY7zXl4
    knrPHWnBmmDHMoiMeP3l nPczCjzI2devNBz1zQrb oWAxZDx7w5VEj9dCyTzz onwK4e9ZLuTAKqWW03F9 pFZP5JQG7iQjIQuC4Bku
    pMsXgVXv3BLzUgSXRplE pNInz6obpgDQGcFmaJgB piTKgcLEGmPE4e6mEKli pqHfZKP75CvOlQylNhV4 t0jbNlBVZ17f02VDIeMI
    wViXBPUzp2ZZixB1xQuM yoZ06aMxZJJ28mfd3POQ z9fAnlkpzviPz146aGWa zcAOhNBS3c14rBihAFp1 zrHiDhphv9ZnVXBqCLjz
    """.split()  # noqa: SIM905 - a list would take a line for each
)


class ElevenLabsVoice(msgspec.Struct):
    voice_id: str
    name: str
    category: str = "premade"
    labels: dict[str, str] = {}


class ElevenLabsVoices(msgspec.Struct):
    voices: list[ElevenLabsVoice]
    total_count: int
    has_more: bool = False


async def voice_option(request: web.Request) -> list[str] | None:
    """The path's voice. It is a list of one, since a string could be read as several names, or as none."""
    voice_id = request.match_info["voice_id"]
    return None if voice_id in STOCK_IDS and voice_id not in await _names(request) else [voice_id]


@routes.get("/v1/voices")
@routes.get("/v2/voices")
async def list_voices(request: web.Request) -> web.Response:
    """The filters count, since a client takes the first match for the voice that it asked for."""
    search, ids = canonical(request.query.get("search", "")).casefold(), request.query.getall("voice_ids", ())
    names = [name for name in await _names(request) if search in name.casefold() and (not ids or name in ids)]
    return json_reply(ElevenLabsVoices([ElevenLabsVoice(name, name) for name in names], len(names)))


@routes.get(f"/v1/voices/{VOICE_ID}")
async def get_voice(request: web.Request) -> web.Response:
    voice_id, names = canonical(request.match_info["voice_id"]), await _names(request)
    if voice_id in names:
        return json_reply(ElevenLabsVoice(voice_id, voice_id))
    if voice_id in STOCK_IDS and names:
        return json_reply(ElevenLabsVoice(voice_id, names[0]))
    raise NotFound(f"Unknown voice {voice_id[:70]!r}. GET /v1/voices lists them.", param="voice_id")


async def _names(request: web.Request) -> list[str]:
    front = request.app[FRONT]
    return await front.quick.run(front.pool.library.names_by_preference)
