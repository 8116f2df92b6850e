# A project of your own, which uses an installed intattn: cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.21)
project(outside C CXX)
find_package(intattn 0.1 REQUIRED)

add_executable(with-shared main.cpp)
target_link_libraries(with-shared intattn::intattn)

add_executable(with-static main.cpp)
target_link_libraries(with-static intattn::static)
