"""The `compactor` command, and the test rig that it shares with the tests."""
