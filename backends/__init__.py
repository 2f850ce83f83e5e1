"""One module or package per framework. Each imports only its own framework."""
