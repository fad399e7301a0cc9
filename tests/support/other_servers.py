"""Routes of each engine for a ScriptedServer. Only llama.cpp's and Ollama's are recorded; see fixtures/README.md."""

from tests.support.scripted_server import FIXTURES


def fixture(path):
    return (FIXTURES / path).read_text()


def model_list(owner):
    return {"data": [{"id": "smollm2", "owned_by": owner}]}


LLAMA_CPP = {
    "/health": {"status": "ok"},
    "/v1/models": fixture("llama.cpp/v1-models.json"),
    "/props": fixture("llama.cpp/props.json"),
    "/metrics": fixture("llama.cpp/metrics-saturated.txt"),
    "/slots": fixture("llama.cpp/slots-saturated.json"),
    "/v1/chat/completions": fixture("llama.cpp/chat-stream.sse"),
}
OLLAMA = {
    "/": "Ollama is running",
    "/v1/models": fixture("ollama/v1-models.json"),
    "/api/version": fixture("ollama/version.json"),
    "/api/ps": fixture("ollama/ps-loaded.json"),
    "/v1/chat/completions": fixture("ollama/chat-stream.sse"),
}
MODELS = model_list("sglang")
SGLANG = {
    "/": "Ollama is running",
    "/v1/models": MODELS,
    "/health": "generates",
    "/server_info": {
        "version": "1.0.1",
        "mem_fraction_static": 0.84,
        "max_total_num_tokens": 900,
        "api_key": "hunter2",
    },
    "/metrics": fixture("written/sglang-metrics.txt"),
}
TGI = {
    "/v1/models": model_list("smollm2"),
    "/health": "may generate",
    "/info": {"model_id": "smollm2", "max_total_tokens": 4096, "max_best_of": 2, "version": "3.3.7"},
    "/metrics": fixture("written/tgi-metrics.txt"),
}
TRITON = {
    "/v2": {"name": "triton", "version": "2.60.0", "extensions": ["statistics"]},
    "/v2/health/ready": "",
    "/v2/models/stats": {"model_stats": [{"name": "smollm2", "version": "1"}]},
    "/metrics": fixture("written/triton-metrics.txt"),
}
NIM = {
    "/v1/models": model_list("system"),
    "/v1/health/live": {"object": "health.response", "message": "Service is live."},
    "/v1/health/ready": {"object": "health.response", "message": "Service is ready."},
    "/v1/version": {"release": "1.8.4", "api": "3.1.0"},
    "/v1/metrics": fixture("written/nim-metrics.txt"),
}
TRTLLM_SERVE = {
    "/v1/models": model_list("tensorrt_llm"),
    "/health": "",
    "/version": {"version": "1.0.0"},
    "/metrics": '[{"iter": 154}]',
}
TRITON_OPENAI = {
    "/v1/models": model_list("Triton Inference Server"),
    "/health/ready": "",
    "/metrics": fixture("written/triton-metrics.txt"),
}
