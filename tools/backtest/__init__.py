"""A back-test: what would regraft have kept on the day of each release, knowing only those before it?"""
