"""The mathematics. Each module has one formula, as a forward and a hand-derived backward. Arguments arrive checked."""
