"""The stated limits of one script."""

MAX_CHARACTERS = 1_000_000
MAX_CALLS = 10_000
MAX_OUTPUT_CHARACTERS = 1_000_000
MAX_RESULT_CHARACTERS = 200_000_000  # of all its calls, which the run keeps in case it pauses
MAX_ARGUMENT_CHARACTERS = 10_000_000  # of one call, as JSON
MAX_ARGUMENT_CHARACTERS_IN_ALL = 50_000_000
MAX_ARGUMENT_ITEMS_IN_ALL = 1_000_000  # an item of a list or dict takes far more memory than its text
MAX_MEMORY_BYTES = 500_000_000
MAX_ATTACHMENTS = 20

# Waiting for a call, a person or the model counts towards none of these.
SECONDS_FOR_STATEMENT = 10
SECONDS_FOR_SCRIPT = 60
SECONDS_OF_SLEEP = 60

# Each has a process of its own. More scripts in one reply wait their turn.
SCRIPTS_AT_ONCE = 8
# Of all runs together, and as many again for scripts that run inside another's calls.
MAX_PROCESSES = 64
SECONDS_FOR_PROCESS = 5  # that a script waits for one, counted from when the last came free
