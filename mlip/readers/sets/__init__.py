"""Read the formats in which other trainers and public collections keep their frames."""
