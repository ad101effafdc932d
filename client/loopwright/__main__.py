from loopwright._cli import main

main()
