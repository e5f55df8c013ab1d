"""The mathematics: each module has one formula, its forward and its gradient. Arguments arrive checked."""
