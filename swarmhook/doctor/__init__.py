"""`swarmhook doctor`: checks that compare the hardware, the files and the running daemon."""
