"""`resumer run`: the front end for a script that was not written for resumer.

`rewriting` makes the script's loops report to `loops`. The loops that are active at a backward pass are the training
`nest`. A checkpoint holds each one's count, and what they have changed in the script's `variables`. A resume runs the
script from its start, and `catching_up` takes the finished items of each loop without running its body.
"""
