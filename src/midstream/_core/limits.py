"""The stated limits. Each is far above real use, and keeps a runaway model from exhausting memory."""

MAX_REPLY_CHARACTERS = 64_000_000
MAX_CALLS_PER_REPLY = 4_096
MAX_NESTING = 100
MAX_MARKER_LINE = 65_536
MAX_RESULT_CHARACTERS = 200_000
MAX_SUB_AGENT_DEPTH = 8
MAX_SUB_AGENTS_AT_ONCE = 2_048
MAX_MEDIA_BYTES = 50_000_000

# After a stop: how long gadgets may take to clean up, and how long a hook may go on waiting.
SECONDS_TO_STOP = 5
HOOK_SECONDS_AFTER_STOP = 1
# How long after a timeout an exclusive call waits for the thread that is left over.
SECONDS_FOR_STRAY_THREAD = 5
