"""Turns the plan into packs: `reader` loads their samples in `workers`, and `pack` lays them end to end."""
