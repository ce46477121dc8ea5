"""Test and measure vbtrain on a GPU within a time limit, and write a report to paste into an issue."""
