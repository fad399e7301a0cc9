"""The kinds of server that gpulse can tell apart. To add one, write its file and list it here."""

from clients.engines.base import Adapter
from clients.engines.litellm import LiteLlm
from clients.engines.llama_cpp import LlamaCpp
from clients.engines.nim import Nim
from clients.engines.ollama import Ollama
from clients.engines.openai import OpenAiCompatible
from clients.engines.plain import PlainHttp
from clients.engines.sglang import SgLang
from clients.engines.tgi import Tgi
from clients.engines.triton import Triton
from clients.engines.triton_openai import TritonOpenAi
from clients.engines.trtllm import TrtllmServe
from clients.engines.vllm import Vllm

# Asked in this order. trtllm-serve and llama.cpp are first because the others read `/metrics`, which would drain the
# one and wake the other. NIM is before the vLLM that may be inside it.
_PARTICULAR: list[Adapter] = [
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
FALLBACKS: list[Adapter] = [OpenAiCompatible(), PlainHttp()]
ADAPTERS: dict[str, Adapter] = {adapter.name: adapter for adapter in (*_PARTICULAR, *FALLBACKS)}
