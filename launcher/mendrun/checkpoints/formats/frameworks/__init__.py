"""Says which files a framework's checkpoint folder must have, with one module for each layout."""
