"""Has a framework write a checkpoint that the script did not ask for."""
