"""Run cases against a loader, and give each its verdict. Nothing here knows pytest."""
