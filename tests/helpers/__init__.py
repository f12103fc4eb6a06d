"""What tests in several folders share: logs with known answers, checks and stand-ins."""
