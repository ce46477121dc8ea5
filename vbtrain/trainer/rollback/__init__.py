"""The callback `rollback`, with which a run recovers from a spike of its loss by itself."""
