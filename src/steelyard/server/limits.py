"""What one request may ask. docs/serving.md states these."""

BODY_BYTES = 4 << 20
NESTING = 64
CHOICES = 128  # prompts times `n`
MESSAGES = 4096
TOOLS = 256
SCHEMA_BYTES = 256 << 10  # of `response_format`, and of all `tools` together
STOPS, STOP_CHARACTERS = 64, 256
PROMPT_SCORES = 1 << 20  # log-probabilities of echoed prompts
STALL_S = 60.0  # for a body to arrive, and for a client to take what is written to it
