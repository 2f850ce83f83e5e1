"""Every size limit. They stand far above real use, and keep bad input from eating the machine."""

# Whole numbers up to here are exact in float64. Later positions hold the value at this one.
LAST_POSITION = 2**53
# Optax counts in int32 and stops here.
LAST_COUNT = 2**31 - 1
# Growing schedules stop near this value, so that they stay finite in float32.
LARGEST_VALUE = 1e30

MAX_DEPTH = 48
MAX_NODES = 100_000
# The nodes after lowering has copied a part for each batch size and each growing cycle.
MAX_UNFOLDED = 200_000
MAX_GROWING_CYCLES = 10_000
MAX_TABLE = 10_000_000
# Up to this length, precision="auto" gives a TPU a table. It takes 4 bytes for each update.
MAX_AUTO_TABLE = 2**20

MAX_JSON_BYTES = 256 * 2**20
MAX_YAML_BYTES = 4 * 2**20
MAX_TOML_BYTES = 2**20
# A level of schedule is a mapping inside a list, and a state wraps a few more around it.
MAX_FILE_DEPTH = 2 * MAX_DEPTH + 16
MAX_FILE_NODES = 400_000
