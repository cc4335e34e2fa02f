"""One module for each file format, and the few pieces that they share. None needs the tool that wrote the file."""
