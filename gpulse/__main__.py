from gpulse.cli.main import main

main()
