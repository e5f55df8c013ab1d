"""The schedules for a GPU, which every other accelerator gets too."""
