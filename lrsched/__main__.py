from lrsched.cli import main

main()
