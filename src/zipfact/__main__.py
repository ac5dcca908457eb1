from zipfact.cli import main

main()
