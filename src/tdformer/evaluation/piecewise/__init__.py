"""The logging policy's value from passes over a log's pieces, with memory that does not grow.

A survey draws a sample, on which the kernel is chosen. The next pass takes the sums of TD, and the
last weighs each unit's errors for the interval. What each pass gives adds up over pieces, so they
can be on other machines, or arrive later.
"""
