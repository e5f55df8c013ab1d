"""How sums, windows and powers are spelled so that XLA compiles them well. No formula lives here."""
