# Runs on the user's files as the branch last saw them. Prints their tree, and then the commits of the user's refs.
tree_of_files
head_of seen
git_in seen for-each-ref --format='%(objectname)' | sort -u
