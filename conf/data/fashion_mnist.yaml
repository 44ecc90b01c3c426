_target_: scaffold.datasets.fashion_mnist.FashionMNIST
root: data/fashion-mnist  # holds the four idx files, gzipped or not
url: http://fashion-mnist.s3-website.eu-central-1.amazonaws.com  # where missing ones come from, checksummed
val_size: 5000            # training images that are held out
shift: 1                  # the most pixels that augmentation moves an image
