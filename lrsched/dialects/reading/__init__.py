"""From a file, a script or a command line to settings, and typed values from those."""
