"""What only REGRAFT_AS_GPU=1 needs: a back end with which a CPU takes a GPU's branches."""
