"""Size limits of the config readers. They stand far above real use."""

MAX_CONFIG_BYTES = 4 * 2**20
MAX_SCRIPT_BYTES = 2**20

# Of values, references, sections, shell blocks and substitutions alike.
MAX_NESTING = 32
# Values visited to resolve one key, references included.
MAX_VALUES = 20_000
# Mappings that one dialect looks into.
MAX_SECTIONS = 10_000
# Words and expansions met while following a script, and the characters they produce.
MAX_SCRIPT_STEPS = 50_000
MAX_EXPANDED_CHARACTERS = 16 * 2**20
# Commands of one script that have options, that name a config file, and that start a run.
MAX_COMMANDS = 500
MAX_BASE_FILES = 16
MAX_RUNS = 64
# Cycles, stages or batch sizes that a config spells out one by one.
MAX_PHASES = 2_000
