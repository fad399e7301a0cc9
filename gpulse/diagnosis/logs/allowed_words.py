"""Lists the words that may stay in a log line: those that engines, libraries and platforms use to describe failures.

Nothing here names a person, a place or a subject of conversation. Leave out what people put in made-up keys and
passwords, such as "secret", "leak", "test" and "admin". Plural, past and -ing forms need no entry of their own.
"""

import re
from functools import lru_cache

_GRAMMAR = """
a about above across after again against all along already also although always among an and another any anymore are
aren around as at automatically back be because been before being below between beyond both but by can cannot could
couldn despite did didn do does doesn don done down due during dynamically each either else enough etc even every few
fewer first for four from further had has hasn have here how however if in inside instead into is isn it its itself
just last later least less like many may maybe might more most much must neither never next no non none nor not nothing
now of off on once one only onto or other otherwise out outside over own per please rather respectively same second
several should shouldn since so some something still such than that the their them then there therefore these they
third this those three through to together too twice two under unless until up upon very via vs was wasn way we were
what when where whether which while whose will with within without won would yet you your zero
"""
_FAILURES = """
abnormal abort absent ambiguous assert assertion backoff backtrace bad break broken bug busy cancel cancelled catch
caught cause conflict corrupt corruption crash critical damage dead deadline deadlock death defunct degrade deny
deprecate die disallow discard disconnect drop dump duplicate empty err errno error evict eviction exc exceed exception
exhaust expire fail failure fatal fault forbid forbidden hang hung illegal impossible improper incompatible incomplete
inconsistency inconsistent incorrect insufficient interrupt invalid issue kill lack lose loss lost malformed mis
misaligned mismatch miss oom overflow overheat overload overrun panic panicked preempt preemption problem raise refuse
reject retcode segfault segmentation stacktrace stale stall starve stuck terminate termination throttle throw thrown
timeout trace traceback truncate unable unauthorized unavailable unbalanced uncaught uncorrectable undefined underflow
unexpected unhandled unhealthy unimplemented unknown unreachable unready unrecognised unrecognized unrecoverable
unresponsive unsatisfied unschedulable unspecified unsupported violation warn warning wrong
"""
_ACTIONS = """
accept access acquire activate add adjust advance agree align alloc allocate allow annotate answer appear append apply
arrive ask assign assume attach attempt authenticate avoid await balance become begin bind block boot bound broadcast
build built calculate calibrate call capture cast change check choose claim clean cleanup clear close collect combine
come communicate compare compile complete compress compute concat configure connect consider construct consume contain
continue convert copy cordon create deallocate declare decode decompress decrease decrypt define delete depend deploy
derive describe deserialize destroy detach detect determine dial differ disable discover dispatch display divide
download drain emit enable encode encounter encrypt end enforce ensure enter establish estimate evaluate exclude exec
execute exist exit expand expect export extend extract fall fallback fetch fill finalize find finish fire fit fix flush
follow force fork format forward found free fuse gather gave generate get give given go gone got grow guarantee halt
handle happen held help hit hold identify ignore implement import include increase indicate infer inherit init
initialize initiate insert inspect install instantiate intend interpret invoke iterate join keep kept know known launch
lead leave left link listen load locate lock look lookup lower made maintain make map mark match mean measure meet
merge mix modify mount move multiply need negotiate normalize notify observe obtain occur offload omit open optimize
overlap override overwrite pack parse pass pause perform permit persist pick ping place poll pop populate prefetch
prepare preserve prevent print proceed process produce profile propagate protect provide publish pull push put quantize
quit ran reach read rebalance rebuild receive reclaim recognize recommend reconcile reconnect recover recv redirect
reduce refer register reinstall release reload remain remove rename render renew repeat replace replay report represent
request require reschedule reserve reset reshape resize resolve respond restart restore resume retrieve retry return
reuse rotate round run sample satisfy save scale scan scatter schedule search see seek seem seen select send sent
serialize serve set setup share show shown shrink shuffle shut shutdown simulate skip sleep solve sort spawn specialize
specify split start stop store submit subscribe succeed suggest supply support suspend swap switch sync synchronise
synchronize take taken tokenize tolerate took touch track transfer transform transpose trigger trust try turn
understand understood unload unlock unpack unset unwrap update upgrade upload use utilize validate verify wait wake
want warm warmup watch went work wrap write written yield
"""
_QUALITIES = """
able absolute abstract acceptable active actual additional alive alternative appropriate arbitrary async asynchronous
asynchronously auto automatic avail available average avg base big binary callable clear common compact compatible
complex concurrent consistent constant contiguous correct critical current custom deep default dense desired
deterministic different dimensional direct distinct distributed divisible double dual dummy dynamic eager early
effective ephemeral equal equivalent evictable exact exclusive expandable expected experimental explicit external extra
false fast final finite floating frozen full generic global good graceful greater half hard hashable healthy helpful
high hybrid identical idle immediate immutable implicit incoming independent indirect inf infinite info initial inner
intermediate internal iterable large latest lazy legacy likely live local logical long low main major mandatory manual
max maximum min minimum minor mixed multi multiple mutually nan native necessary negative nested new nil nonzero normal
null numeric numerical odd offline ok okay old online optional original outer outgoing overridden parallel partial peak
pending persistent physical piecewise plain positional positive possible potential present previous primary prior
proper public quick random raw readable readonly ready recent recursive regular relative remote residual responsive
safe secondary separate sequential serializable short similar simple single sliding slow small soft sparse special
specific stable standard static strict subscriptable successful sufficient suitable sure symbolic symmetric temporary
top total transient true unallocated unhashable unified uninitialized unique unsafe unstable unused upper upstream
usable usual valid verbose virtual visible whole writable
"""
_THINGS = """
accelerator action activation actor adapter addr address affinity agent algorithm alias alignment allocation allocator
amount annotation api app application arch architecture archive arg argument argv array assignment attention attr
attribute audio authentication authorization autoscaler autotune axes axis backend background backlog bandwidth barrier
batch bias billing bin bit blob block board body bool boolean boundary bridge broker bucket budget buffer bundle bus
byte cache callback capability capacity card case cert certificate chain channel char character chat checkpoint
checksum child choice chunk class client clock cls cluster cmd code codec codegen col collection collective column
combination comm command commit communication communicator comparison compatibility compilation compiler completion
component computation concurrency condition conf config configuration connection connector const constraint constructor
consumption container content context control controller conv conversion coordinator core coroutine count counter
creation ctx cursor cycle daemon data database dataset date db debug declaration decoder definition delay delimiter
delta dependency deployment depth desc description descriptor destination detail detokenizer dev device dict dictionary
difference digest dim dimension dir direction directory disk display dist distribution division divisor doc
documentation domain draft driver dst dtype duration edge element embed embedding encoder endpoint engine entity entry
entrypoint enum env environ environment event example executable execution executor expert expression ext extension
fabric factor factory feature field file filename filesystem filter firmware flag float fn folder form format fraction
fragmentation frame frontend fs func function fusion future gate gateway generation generator goroutine gradient
grammar graph grid group guard handler handshake hardware hash head header health heap heartbeat height heuristic
hidden history home hook host hostname hub id identifier idx image impl implementation index indices inference
information init initialization initializer inode input installation instance instruction int integer interface
interpreter interval invariant item iteration iterator job kernel key keyword kind kwargs label lambda language latency
launcher layer layout leader lease len length level lib library license lifespan limit line linear link list listener
literal liveness loader location log logger logic logit logprob loop machine management manager manifest mapping mask
master mat matmul matrix mem member memory mesh message meta metadata method metric middleware minute mode model module
monitor mount msg multimodal name namespace ndarray ndim network node norm notice num number obj object offset op
operand operation operator opt optimization option order ordinal origin output overhead owner package pad page pair
parallelism param parameter parent parser part partition patch path pattern payload peer percent performance period
permission phase pid pipe pipeline pixel placeholder placement plan platform plugin pod point pointer policy pool port
position post power precision prefill prefix pressure prestart priority probability probe proc processor product
program progress proj prompt property protocol provider proxy ptr quant quantity quantization query queue quorum quota
range rank rate ratio reader readiness reason recipe record recursion reduction ref reference regex region registry
replica replication repo repository req requirement res resolution resolver resource response rest result revision ring
role root rope rotary rounding route router routine row rule runner runtime sampler scalar sched scheduler schema
scheme scope script sec section seed segment selector self semaphore seq sequence server serverless service session
setting shape shard shell shim side sig signal signature signum sink size slab slice slot snapshot socket source space
span spec specification speculative speed src srv stack stage startup stat state statement status stderr stdin stdout
step storage str strategy stream stride string struct structure sub subclass subprocess suffix sum supervisor symbol
syntax sys system table tag taint target task temp temperature template tensor text thread threshold throughput tile
time timer timestamp tmp token tokenizer tool toolchain toolkit topology traffic transport tree tuple type ulimit unit
untolerated uri url usage user username usr util utilization uuid validation validator value var variable variant
vector verification version victim video view vision vocab vocabulary volume watchdog watcher web webserver weight
wheel width window word worker workflow workload workspace world wrapper writer zone
"""
_NAMES = """
aiohttp amd ampere anon anyio arm ascii asgi asyncio aten attn avx awq bash bf bfloat bitsandbytes blackwell blas bnb
causal cc cdi cgroup cli cmake co com compressed conda containerd cpp cpu cpython csrc cu cublas cuda cudagraph cudart
cudnn cumem cutlass deepgemm deepseek dns docker dp dynamo ecc eof ep epoll fa fabric fastapi fd flash flashinfer fp gb
gcc gcs geforce gemm gemma ggml gguf gib gin glibc glm gloo gnu gpt gptq gpu grpc gsp hf hip hopper html http https
httpx huggingface ib inductor infiniband instruct io ip ipc ipv jinja jit json kb kib kubelet kubernetes kv libc linux
llama llm llvm lm localhost lora malloc mamba marlin mb memcpy memset mib mig mistral mixtral mla mlir mlock mlp mm
mmap mmu modelscope moe mp mpi mq ms mtp multiproc multiprocessing mxfp nccl nfs ninja nixl nn numa numpy nvcc nvfp
nvidia nvlink nvml nvrm nvswitch nvtx oci ollama omp openai org os pci pcie pickle pip pp pt ptx ptxas py pydantic
python pytorch qkv qwen ram ray rdma realloc redis rms rocblas rocm rpc rss rtx runc runpod rust safetensors sdk
sentencepiece sgl sglang sh shm sigabrt sigbus sigill sigint sigkill sigquit sigsegv sigterm site sm smi softmax spmd
srt ssh ssl ssm sso starlette std swa sxm systemd tb tcp tensorrt tesla tgi tib tiktoken tls torch torchdynamo
torchinductor torchvision tp transformer triton trt trtllm ttft ucx uid uint unicode unix urllib utf uva uvicorn uvloop
venv vllm vm vram xformers xgrammar xid xml yaml zmq
"""
_WORDS = frozenset(f"{_GRAMMAR} {_FAILURES} {_ACTIONS} {_QUALITIES} {_THINGS} {_NAMES}".split())
_FAILURE_WORDS = frozenset([*_FAILURES.split(), "cannot", "not", "no"])
_GRAMMAR_AND_FAILURES = _FAILURE_WORDS.union(_GRAMMAR.split())
_ENDINGS = {"s": [""], "es": [""], "ies": ["y"], "ied": ["y"], "ly": [""], "ed": ["", "e"], "ing": ["", "e"]}
_ADJECTIVE_ENDINGS = {"er": ["", "e"], "est": ["", "e"]}
_QUALITY_WORDS = frozenset(_QUALITIES.split())
_DOUBLED_LETTER = re.compile(r"(.)\1$")


@lru_cache(maxsize=8192)
def is_known_word(word: str) -> bool:
    word = word.lower()
    if _is_form_of(word, _WORDS, _ENDINGS) or _is_form_of(word, _QUALITY_WORDS, _ADJECTIVE_ENDINGS):
        return True
    return len(word) > 6 and word.startswith(("un", "re")) and _is_form_of(word[2:], _WORDS, _ENDINGS)


def has_failure_word(text: str) -> bool:
    return any(_is_form_of(word, _FAILURE_WORDS, _ENDINGS) for word in re.findall(r"[a-z]+", text.lower()))


def is_grammar_or_failure(word: str) -> bool:
    """Return whether the word is one of grammar or of failure, which names no thing."""
    return _is_form_of(word.lower(), _GRAMMAR_AND_FAILURES, _ENDINGS)


def _is_form_of(word: str, words: frozenset[str], endings: dict[str, list[str]]) -> bool:
    if word in words:
        return True
    for ending, replacements in endings.items():
        if word.endswith(ending) and len(stem := word.removesuffix(ending)) > 1:
            stems = [_DOUBLED_LETTER.sub(r"\1", stem), *(stem + replacement for replacement in replacements)]
            if not words.isdisjoint(stems):
                return True
    return False
