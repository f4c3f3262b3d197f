"""CPU pools: their cores, the choice among them, and the NRI plugin that pins containers."""
