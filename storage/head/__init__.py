"""The series and samples in memory."""
