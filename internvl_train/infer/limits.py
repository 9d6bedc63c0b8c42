"""The defaults of generation, which the command line needs before anything heavy is imported."""

# So many answers are under way at once, in this process or on a server.
BATCH_SIZE = 64
PREDICT_TOKEN_LIMIT = 1024
# `pairs` samples this many answers to a question, and makes at most this many pairs of them.
ANSWERS_TO_SAMPLE = 8
PAIRS_PER_ROW = 2
# Unless the user has set a limit, a model that opens a `<think>` block gets this many tokens more.
TOKENS_FOR_A_THOUGHT = 4096
