"""What every source yields and every target takes. Nothing here moves a byte."""
