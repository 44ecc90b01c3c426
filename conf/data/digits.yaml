_target_: scaffold.datasets.digits.Digits
