"""What one request may ask, and what all of them may hold. docs/serving.md states these."""

from steelyard.planner.allowances import IMAGE_REQUEST_BYTES, REQUEST_BYTES, RESPONSE_STORE_BYTES

# A connection
HEAD_BYTES = 32 << 10  # the request line and the headers
HEAD_S = 20.0  # for them to arrive
STALL_S = 60.0  # for a body to arrive, and for a client to take what is written to it
KEEP_ALIVE_S = 3.0  # of silence in a stream; httpx by default gives up after 5
SILENT_WAIT_S = 25.0  # of a stream for its model, within which a refusal keeps its status; some proxies allow 30
SPARE_CONNECTIONS = 512  # beyond one for each place in the queue

# A body
BODY_BYTES = 4 << 20  # less its images
IMAGE_BODY_BYTES = 64 << 20  # with them, where some model takes images
NESTING = 64
JSON_VALUES = 1 << 20  # of any kind, token ids included
JSON_STRINGS = 1 << 18  # keys included
JSON_CONTAINERS = 1 << 16  # objects and arrays
NUMBER_CHARACTERS = 1024

# Its fields
CHOICES = 128  # prompts times `n`
TEXTS = 2048  # to embed or rerank
MESSAGES = 16_384
TOOLS = 2048
TOOLS_BYTES = 2 << 20  # of all tools together
SCHEMA_BYTES = 256 << 10  # of the schema or the grammar of an answer
STOPS = 64
STOP_CHARACTERS = 256
SALT_CHARACTERS = 1024
COUNTED_TOKENS = 1 << 20  # of a prompt that is only counted or tokenized, unless the context is longer
PROMPT_SCORES = 1 << 20  # log-probabilities of echoed prompts
REPLY_SCORES = 1 << 21  # log-probabilities of a reply that is not streamed
RESPONSE_BYTES = 16 << 20  # of the output of a response, which its last events repeat

# All requests together
MEMORY_BYTES = REQUEST_BYTES  # beyond the token ids of a full batch
IMAGE_MEMORY_BYTES = IMAGE_REQUEST_BYTES  # more, where some model takes images
STORE_BYTES = RESPONSE_STORE_BYTES  # of stored responses
IGNORED_NAMES = 256  # of fields and hosted tools, that the log tells of
STEP_S = 60.0  # after which a step counts as stuck, unless earlier steps were slow too
