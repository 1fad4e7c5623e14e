"""Paddle 3's JSON programs, whose form Paddle calls PIR. They are converted to Paddle 2's, to share its rules."""
