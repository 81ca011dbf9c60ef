"""A network as the operations that its `forward` really runs, and the passes over that graph."""
