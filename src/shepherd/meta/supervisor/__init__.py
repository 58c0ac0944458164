"""The live supervisor: several workers on one repository, brought to a merged, passing result."""
