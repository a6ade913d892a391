"""A GPU's launches and host syncs, counted on a CPU, and the H100 times that the counts predict."""
