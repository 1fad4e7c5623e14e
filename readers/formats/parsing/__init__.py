"""What the formats' parsers share."""
