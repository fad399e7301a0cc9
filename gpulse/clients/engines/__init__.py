"""Adapters for the inference engines that gpulse can detect.

To add an engine, write an EngineAdapter in this package, list it here, and add a row to docs/engines.md.
"""

from gpulse.clients.engines.base import EngineAdapter
from gpulse.clients.engines.generic import PlainHttp
from gpulse.clients.engines.litellm import LiteLlm
from gpulse.clients.engines.llama_cpp import LlamaCpp
from gpulse.clients.engines.nim import Nim
from gpulse.clients.engines.ollama import Ollama
from gpulse.clients.engines.openai import OpenAiCompatible
from gpulse.clients.engines.sglang import SgLang
from gpulse.clients.engines.tgi import Tgi
from gpulse.clients.engines.triton import Triton
from gpulse.clients.engines.triton_openai import TritonOpenAi
from gpulse.clients.engines.trtllm import TrtllmServe
from gpulse.clients.engines.vllm import Vllm

# Detection tries the adapters in this order. trtllm-serve and llama.cpp come first because the other adapters read
# `/metrics`, which would drain trtllm-serve's statistics and wake a sleeping llama.cpp. NIM comes before vLLM, which
# may run inside it.
_SPECIFIC: list[EngineAdapter] = [
    TrtllmServe(),
    LlamaCpp(),
    Nim(),
    Vllm(),
    LiteLlm(),
    SgLang(),
    Tgi(),
    Ollama(),
    Triton(),
    TritonOpenAi(),
]
FALLBACKS: list[EngineAdapter] = [OpenAiCompatible(), PlainHttp()]
ADAPTERS: dict[str, EngineAdapter] = {adapter.name: adapter for adapter in (*_SPECIFIC, *FALLBACKS)}
