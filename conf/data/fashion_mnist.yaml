_target_: scaffold.datasets.fashion_mnist.FashionMNIST
root: data/fashion-mnist  # the folder with the four idx files, gzipped or not
url: http://fashion-mnist.s3-website.eu-central-1.amazonaws.com  # missing files are downloaded and checksummed
val_size: 5000            # training images that are held out for validation
shift: 1                  # augmentation shifts an image by up to this many pixels
