"""One file per trainer. The file's name is the `trainer` name, and it defines `DIALECT`."""
