"""The schedules for a CPU."""
