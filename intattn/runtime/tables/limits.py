"""The limits that Python, C and the verifier page share. native/tools/make_formats.py writes them out for those."""

MAX_VOCAB = 2**20
MAX_HIDDEN = 8192
MAX_MLP = 65536
MAX_LAYERS = 1024
MAX_HEADS = 1024
MAX_MODEL_HEAD_DIM = 512
MAX_QUERY_WIDTH = 65536
MAX_CONTEXT = 2**31 - 1
MAX_ROPES = 2
MAX_POSITIONS = 2**15  # in a learned table of them
MAX_EXPERTS = 1024  # in a layer
MAX_ALL_EXPERTS = 2**14  # in a model, so that its file's header has room for their tensors
MAX_TAPS = 8  # of a convolution, so that their sum fits 2^30
MAX_DELTA_DIM = 192  # of a delta net's keys and of its values, so that a reading of its state fits int32
MAX_STATE_WORDS = 2**27  # that all of a model's delta nets keep for one sequence
MAX_MODEL_SOFTCAP = 10_000

MAX_FREE_REWIND = 256  # tokens that a sliding layer keeps beyond its window

MAX_HEADER_BYTES = 2**24
MAX_CODE = 2**30  # in size: of a vector's codes, and of a row's scale
MAX_RATIO = 2**31
MAX_LOGIT = 2**30  # in size

MAX_STOPS = 64
MAX_STOP_CHARACTERS = 256  # code points
MAX_TAG_CHARACTERS = 64  # that open or close a thought, or open calls
MAX_STOP_TOKENS = 2**24  # as they are given, with any repeats
MAX_CONSTRAINT_CHARACTERS = 2**18
MAX_TOP_LOGPROBS = 20
