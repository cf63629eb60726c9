"""The routes of every task but generation, whose dialects are in `api/`.

A row here is a route of the server, an entry of /openapi.json, and a url that a batch's line may have.
"""

from tercet.frontend.api.responder import Endpoint
from tercet.frontend.tasks.pooling import dialects
from tercet.frontend.tasks.pooling import endpoints as pooling
from tercet.frontend.tasks.speech import endpoints as speech
from tercet.frontend.tasks.speech.forms import read_form

ENDPOINTS = {  # by how their paths end
    "audio/transcriptions": Endpoint(
        ["/v1/audio/transcriptions"],
        "Transcribe a recording",
        speech.transcribe,
        speech.TranscriptionBody,
        read_form=read_form,
        task="transcribe",
    ),
    "audio/translations": Endpoint(
        ["/v1/audio/translations"],
        "Translate a recording",
        speech.translate,
        speech.TranscriptionBody,
        read_form=read_form,
        task="transcribe",
    ),
    "embeddings": Endpoint(["/v1/embeddings"], "Embed texts", pooling.embeddings, pooling.EmbeddingsBody, task="embed"),
    "rerank": Endpoint(
        ["/rerank", "/v1/rerank", "/v2/rerank"],
        "Rank documents for a query",
        dialects.rerank,
        pooling.RerankBody,
        task="score",
    ),
    "score": Endpoint(["/score", "/v1/score"], "Score pairs of texts", pooling.score, pooling.ScoreBody, task="score"),
    "classify": Endpoint(
        ["/classify"], "Classify texts, or pairs of texts", pooling.classify, pooling.InputBody, task="classify"
    ),
}
