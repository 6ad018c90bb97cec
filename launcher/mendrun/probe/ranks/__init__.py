"""Reports what the supervisor needs to compare this rank with the others.

Step times show a straggler, checksums of the weights show replicas that drift apart, and the last
collectives show which rank the others wait for.
"""
